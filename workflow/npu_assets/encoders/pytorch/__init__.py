"""These modules run in the PyTorch environment. Of the workflow's packages, they use only ours."""
