"""Draw the paper's activation plots from this study's first seed: python tuning/conditional_aerial/plots.py"""

from pathlib import Path

from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image

from keras_condnets import evaluation
from keras_condnets.training.recipe import expand

HERE = Path(__file__).parent
ROWS = [("BN", "bottom"), ("CGN%2C%20all", "bottom"), ("CGN%2C%20all", "z")]
PLOTS = [evaluation.activation_heatmap, evaluation.tsne, evaluation.feature_variability]
WIDTH, HEIGHT = 640, 440

if __name__ == "__main__":
    sheet, data = Image.new("RGB", (WIDTH * len(PLOTS), HEIGHT * len(ROWS)), "white"), "$KERAS_CONDNETS_DATA/aerial"
    for row, (arm, layer) in enumerate(ROWS):
        found = evaluation.activations(
            HERE / f"results/runs/{arm}-seed-0", expand(f"{data}/index.csv"), layer, limit=400
        )
        for column, plot in enumerate(PLOTS):
            pixels, size = FigureCanvasAgg(plot(found).figure).print_to_buffer()
            picture = Image.frombytes("RGBA", size, pixels).convert("RGB")
            picture.thumbnail((WIDTH, HEIGHT), Image.Resampling.LANCZOS)
            sheet.paste(picture, (column * WIDTH, row * HEIGHT))
    sheet.quantize().save(HERE.parents[1] / "docs/images/features.png", optimize=True)
