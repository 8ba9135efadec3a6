"""One module per host family. Each adapter restates the forward pass of one kind of host module."""
