# ogbn-papers100M, for a cluster. `test_acc` is OGB's metric. Only 1% of the nodes are labelled, so it trains and
# validates on their neighbourhoods. Pass the number of GPUs as `data_parallel`.
#   scalegnn convert dataset/ogbn_papers100M papers.store --undirected --dtype fp16
#   scalegnn plan papers.store --batch-size 1024 --num-neighbors 15 10 5 --architecture sage
#   srun scalegnn fit --config examples/ogbn_papers100M.yaml --data.data papers.store --trainer.strategy.data_parallel 8
model:
  architecture: sage
data:
  batch_size: 1024
  num_neighbors: [15, 10, 5]
  eval_num_neighbors: [20, 20, 20]
  eval_batch_size: 4096
trainer:
  max_epochs: 25
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {monitor: val_acc, mode: max, filename: best}
