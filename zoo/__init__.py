"""The pretrained models: one folder each, with `recipe.toml`, `model.keras` and `card.json`."""
