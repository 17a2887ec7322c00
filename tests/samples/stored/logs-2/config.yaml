version: 1
criterion: ctc
ctc:
  topology: standard
  alternatives: true
  delay_penalty: 0.0
  prior_scale: 0.0
  prior_momentum: 0.01
  from_logits: false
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
  biphones: false
  denominator: null
  label_offset: 0
  leaky_hmm: 0.0
  open_ends: false
  boost: 0.0
  xent_regularize: 0.0
  xent_head: false
  l2_regularize: 0.0
word_piece:
  pieces: []
  pairs: 20
  blank: optional
  allow_repeats: false
  ngram: 0
duration_crf:
  max_duration: 8
minimum_risk:
  base: ctc
  hypotheses: nbest
  num_hypotheses: 4
  beam: 10.0
  unit: token
  temperature: 1.0
  criterion_weight: 0.1
stc:
  insertion_prob: 0.5
  final_insertion_prob: null
  half_life: null
otc:
  self_loop_weight: 0.0
  bypass_weight: -10.0
mix:
  weights:
    lfmmi:
    - - 0.2
      - 0.0
    - - 0.3
      - 1.0
    ctc:
    - - 0.2
      - 1.0
    - - 0.3
      - 0.1
plugins: {}
name: demo
corpus: /data/corpus
lexicon: /data/corpus/lexicon.txt
encoding: null
out: /data/two
cache: /data/exp/cache
epochs: 2
seed: 0
init: null
resume: false
device: cpu
precision: float32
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
  workers: 0
  store_features: true
  allow_commands: false
  download: false
  download_url: https://www.openslr.org/resources
units:
  type: phones
  silence: SIL
  silence_prob: 0.5
  oov: null
  remove_stress: false
  vocab_size: 500
  algorithm: bpe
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
  lstm_layers: 2
  options: {}
optimizer:
  lr: 0.002
  criterion_lr: 0.001
  weight_decay: 0.05
  warmup: 0.1
  clip_norm: 1.0
  clip_value: null
  accumulate: 1
checkpoint:
  every: null
  keep: 0
log:
  every: 20
  tensorboard: false
decode:
  lexicon: null
  lm: null
  lm_order: 2
  lm_weights:
  - 0.5
  - 1.0
  word_penalties:
  - -1.0
  - 0.0
  - 1.0
  beam: 20.0
  max_active: 2000
