# The synthetic corpus of `asrloss demo`: a small model, trained for a few seconds.
version: 1
epochs: 10
data: {max_duration: 15, num_buckets: 5}
units: {silence: SIL}
augment: {frequency_masks: 1, frequency_mask_size: 5, time_masks: 0}
model: {channels: 64, layers: 3, dropout: 0.0}
optimizer: {lr: 5e-3, criterion_lr: 5e-3}
