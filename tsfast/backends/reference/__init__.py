"""The `reference` backend: what each op computes, in ordinary differentiable PyTorch.

Nothing here is tuned. It is the oracle for the other two backends, and it serves the calls that they cannot: ONNX,
`torch.func`, forward mode and second derivatives. Inputs are already validated.
"""
