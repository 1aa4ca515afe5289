"""The torch process: device, precision, memory, distributed training and signals."""
