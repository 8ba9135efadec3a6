"""Verify that an adapter reproduces a host module: probes, the audit of their coverage, and run-time guards."""
