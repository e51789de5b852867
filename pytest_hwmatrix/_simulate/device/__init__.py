"""The device itself. These modules import torch, which loads them through its autoload."""
