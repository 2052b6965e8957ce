"""A layer's computation, written once for the quantiser and for the NPU graph.

`models.reference` computes the same from the checkpoint as it stands, and stays apart as the judge.
"""
