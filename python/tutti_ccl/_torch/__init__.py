"""The backend "tutti" of torch.distributed."""
