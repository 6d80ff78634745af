"""SPIR-V for Vulkan, within what naga, the reader in wgpu, gets right."""
