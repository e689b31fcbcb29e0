"""The probe that counts any PyTorch training. All the adapters for torch share it."""
