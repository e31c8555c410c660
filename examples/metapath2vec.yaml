# metapath2vec on user-item pairs. An edge type's middle name is enough where no other type has it.
#   scalegnn fit --config examples/metapath2vec.yaml --data.data pairs.npz
model:
  class_path: lightning_scalegnn.models.MetaPath2Vec
  init_args: {channels: 64}
data:
  batch_size: 512
  walks:
    metapath: [to, rev_to]
    walk_length: 20
    context_size: 5
    walks_per_node: 2
trainer:
  max_epochs: 5
