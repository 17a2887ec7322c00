# A short training on AN4's phones; see README.md here. Give the corpus as corpus=...
version: 1
epochs: 18
data: {train: train, dev: dev, test: test}
units: {silence: SIL}
model: {channels: 128}
otc: {self_loop_weight: 2}
