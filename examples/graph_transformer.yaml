# The graph transformer on the whole graph. The planner chooses how its attention is split, and says why:
#   scalegnn fit --config examples/graph_transformer.yaml --data.data graph.npz
model:
  architecture: transformer
  hidden_channels: 64
  heads: 4
  num_layers: 3
  dropout: 0.1
trainer:
  devices: 4
  max_epochs: 200
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {monitor: val_loss, filename: best}
