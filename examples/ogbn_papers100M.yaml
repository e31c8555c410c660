# ogbn-papers100M, for a cluster. `test_acc` is OGB's metric. Only 1% of the nodes are labelled, so `train_fraction`
# puts more of them in each sample. `scalegnn plan` tells how many ranks training and evaluation need.
#   scalegnn convert dataset/ogbn_papers100M papers.store --undirected --dtype fp16
#   scalegnn plan papers.store --batch-size 16777216 --hosts 8
#   srun scalegnn fit --config examples/ogbn_papers100M.yaml --data.data papers.store --trainer.num_nodes 8
model:
  architecture: residual_gcn
data:
  batch_size: 16777216
  train_fraction: 0.05
trainer:
  strategy:
    class_path: lightning_scalegnn.ScaleGNNStrategy
    init_args: {memory_budget: 40GiB}  # of a card's 80 GB. The whole graph's evaluation needs it on few hosts.
  max_epochs: 200
  check_val_every_n_epoch: 10
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {monitor: val_acc, mode: max, filename: best}
