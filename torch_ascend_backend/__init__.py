"""`torch.compile(model, backend="ascend")`."""
