# Part of the stub of `_native`.
