# CMU's AN4 in LibriSpeech's layout; see recipes/an4. Give its folder as corpus=...
version: 1
criterion: ctc
epochs: 14

data:
  train: train
  dev: dev
  test: test
  max_duration: 50

units:
  silence: SIL  # The lexicon has none, and ASG has no blank to spend pauses on.
  word_positions: true  # Or FOUR T and FORTY would have the same tokens.

augment:
  speeds: [0.88, 0.94, 1.0, 1.06, 1.12]
  frequency_warp: 2
  frequency_gain: 6

model:
  channels: 128
  layers: 6
  subsampling: 3
  dropout: 0.2

optimizer: {type: muon, lr: 5e-3, weight_decay: 0.2, warmup: 0.05}

decode:
  word_penalties: [-1, 0, 1, 2, 3, 4]

asg:
  num_replabels: 1  # Spelling doubles phones across words: "E E", "SIX SEVEN".

lfmmi:
  lm: ngram
  lm_order: 2
  ctc_weight: 0  # With no warm start either: here LF-MMI trains alone from random weights.
  ctc_warm_start: 0

transducer: {channels: 128, ctc_weight: 0.3}
tdt: {channels: 128, ctc_weight: 0.3}
