"""The one gateway to native code: argument checks, workspaces and autograd. Private."""
