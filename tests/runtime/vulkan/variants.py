"""Clients for the same Vulkan device that do without some of its features."""

import dataclasses
import functools

from cubepy.runtime.vulkan.adapters import adapters
from cubepy.runtime.vulkan.client import VulkanClient


@functools.cache
def vulkan_without(*features, **limits):
    adapter = adapters()[0]
    kept = adapter.features - {*features, "matrices"}  # finding those takes a launch
    lesser = dataclasses.replace(adapter, features=kept, **limits)
    return VulkanClient("vulkan:0", lesser)


@functools.cache
def vulkan_with(feature):
    """With a feature of targets that only some drivers are given."""
    own = vulkan_without.__wrapped__()
    own._target = dataclasses.replace(own._target, features=own._target.features | {feature})
    return own
