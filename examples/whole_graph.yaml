# The usual two-layer GCN on the whole graph, on two ranks:
#   scalegnn fit --config examples/whole_graph.yaml --data.data graph.npz
model:
  architecture: gcn
  hidden_channels: 64
  num_layers: 2
  dropout: 0.5
  lr: 0.01
  weight_decay: 0.0005
trainer:
  devices: 2
  max_epochs: 200
