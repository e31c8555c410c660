# The residual GCN on samples, in two replicas of a (2, 2, 1) grid, keeping the best checkpoint:
#   scalegnn fit --config examples/sampled.yaml --data.data graph.npz
model:
  architecture: residual_gcn
data:
  batch_size: 4096
trainer:
  devices: 8
  max_epochs: 100
  strategy:
    class_path: lightning_scalegnn.ScaleGNNStrategy
    init_args:
      grid: [2, 2, 1]
      strict: true
      timeout: "0:10:00"
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {monitor: val_acc, mode: max, filename: best}
    - class_path: EarlyStopping
      init_args: {monitor: val_acc, mode: max, patience: 20}
