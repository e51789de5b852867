"""Somebody else's library. One line of it is wrong on any accelerator."""

import torch


def brighten(image, amount):
    return (image + amount).clamp(0, 1)


def shade(image):
    ramp = torch.linspace(0, 1, image.shape[-1])  # lacks device=image.device
    return image * ramp


def output_size(size, stride):
    return -(-size // stride)
