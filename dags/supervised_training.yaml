name: fashion
task: workloads.fashion:Fashion
data:
  train: /usr/share/datasets/fashion-mnist/train-*
  validation: /usr/share/datasets/fashion-mnist/t10k-*
training:
  epochs: 6
  batch_size: 256
  optimizer: adam
  learning_rate: 0.01
  schedule: one_cycle
  noise_every: 50
checkpoints: {every: 10s}
resources: {workers: 2}
