"""`npu-assets serve` offers OpenAI's API over twins and bundles."""
