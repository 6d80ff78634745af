"""The client for any GPU that wgpu can drive."""
