# For .github/workflows/ in the repository that holds your config/config.yaml and npu-assets.lock.
# Set the variables NPU_ASSETS_REPOSITORY (owner/name) and NPU_ASSETS_REF (a commit or tag) there.
name: release
on:
  push:
    tags: ["v*"]
    branches: [main] # fills the cache: a tag can read this branch's, but not another tag's
permissions:
  contents: write
jobs:
  release:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/checkout@v4
        with:
          repository: ${{ vars.NPU_ASSETS_REPOSITORY }}
          ref: ${{ vars.NPU_ASSETS_REF }}
          path: npu-assets
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface/hub
          key: checkpoints-${{ hashFiles('npu-assets.lock') }}
      - uses: actions/cache/restore@v4 # any earlier build/ will do: its results go by content
        with:
          path: build
          key: build-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: build-
      - name: Build
        run: |
          npu-assets/scripts/run npu-assets build release --config locked=true
          npu-assets/scripts/run npu-assets prune --force
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }} # for gated checkpoints
      - uses: actions/cache/save@v4
        if: always() # a failed run then resumes
        with:
          path: build
          key: build-${{ github.run_id }}-${{ github.run_attempt }}
      - name: Keep the reports, also after a failure
        if: always()
        uses: actions/upload-artifact@v4
        with:
          name: reports
          path: |
            reports
            logs
      - name: Cut archives into pieces under GitHub's limit of 2 GiB
        run: |
          for archive in dist/*.tar; do
            if [ "$(stat -c %s "$archive")" -gt "$PIECE_BYTES" ]; then
              split -b "$PIECE_BYTES" -d "$archive" "$archive.part"
              rm "$archive"
            fi
          done
        env:
          PIECE_BYTES: "2000000000"
      - name: Publish
        if: github.ref_type == 'tag'
        run: gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
