version: 1
name: demo
corpus: /tmp/sample-logs/corpus
lexicon: /tmp/sample-logs/corpus/lexicon.txt
out: /tmp/sample-logs/run
cache: /tmp/sample-logs/exp/cache
criterion: asg
epochs: 3
seed: 0
data:
  train:
  - train
  dev:
  - dev
  test:
  - test
  max_duration: 15.0
  num_buckets: 5
  on_error: stop
units:
  type: phones
  silence: SIL
  silence_prob: 0.5
  oov: null
features:
  sampling_rate: 16000
  num_filters: 40
augment:
  speeds:
  - 1.0
  frequency_masks: 1
  frequency_mask_size: 5
  time_masks: 0
  time_mask_size: 10
model:
  type: tdnn
  channels: 16
  layers: 1
  subsampling: 3
  dropout: 0.0
optimizer:
  lr: 0.005
  criterion_lr: 0.005
  weight_decay: 0.05
  warmup: 0.1
  clip_norm: 1.0
ctc:
  topology: standard
asg:
  num_replabels: 1
  garbage: false
lfmmi:
  topology: standard
  lm: ngram
  lm_order: 2
  den_scale: 1.0
  ctc_weight: 0.0
  ctc_warm_start: 0.0
