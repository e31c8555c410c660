"""`torch.distributed` over mpi4py, since torch's wheels are built without MPI. Nothing here imports it before use."""
