"""The tables of the two papers: which arm and domain of which study fills each cell, and what the paper has there."""

from dataclasses import dataclass
from typing import NamedTuple


class Cell(NamedTuple):
    study: str
    arm: str
    part: str
    """A test domain, or `score`, `validation` or `gap`."""
    published: float | None = None


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: dict[str, list[Cell | None]]
    differences: str
    finding: str


def digits(source: str, target: str, published: list[float]) -> list[Cell | None]:
    study, arms = f"nsl_{source.lower()}", ("plain", "NSL")
    if source == target:
        return [*(Cell(study, arm, source.lower(), p) for arm, p in zip(arms, published, strict=True)), None, None]
    cells = [(study, arm) for arm in arms] + [("nsl_adversarial", f"{arm}, to {target}") for arm in arms]
    return [Cell(*cell, target, p) for cell, p in zip(cells, published, strict=True)]


DIGITS = {
    ("MNIST", "MNIST"): [99.2, 99.2],
    ("MNIST", "MNIST-m"): [57.6, 88.3, 64.3, 95.7],
    ("MNIST", "SVHN"): [32.4, 63.9, 30.2, 64.1],
    ("MNIST", "MNIST-p"): [66.2, 81.9, 85.0, 88.2],
    ("MNIST", "MNIST-s"): [36.9, 56.0, 74.5, 80.3],
    ("MNIST", "MNIST-v"): [12.0, 51.0, 11.8, 94.2],
    ("SVHN", "SVHN"): [89.1, 91.9],
    ("SVHN", "MNIST"): [62.2, 69.8, 61.3, 74.5],
}
STREAMS = {"plain": (76.6, 57.6), "NSL": (66.4, 88.3), "parallel": (77.1, None), "NSL + parallel": (79.1, 87.7)}
VESSEL_ARMS = ["plain", "NSL 5", "NSL 11", "equalised"]
VESSELS = {
    ("DRIVE", "DRIVE"): [80.3, 80.4, 78.8, 79.1],
    ("DRIVE", "STARE"): [65.2, 70.5, 74.0, 59.9],
    ("STARE", "STARE"): [73.1, 78.1, 78.8, None],
    ("STARE", "DRIVE"): [62.2, 69.9, 69.9, None],
}
CELLS = {"plain": (88.4, 77.0), "contrast enhanced": (90.2, 78.3), "NSL 9": (95.8, 84.2)}
BUILDINGS = {
    "BN": (68.0, 71.9, 3.9),
    "GN": (63.7, 71.4, 7.7),
    "LCN": (69.9, None, None),
    "CBN, encoder": (66.5, None, None),
    "CGN, encoder": (68.7, None, None),
    "CGN, decoder": (None, None, None),
    "CBN, all": (68.5, 72.2, 3.7),
    "CGN, all": (70.6, 72.8, 2.2),
    "CGN, alpha 0": (66.3, None, None),
    "CGN, direct": (None, None, None),
}
TIL = {"BN": None, "GN": None, "LCN": None, "CBN": None, "CGN": 92.9, "CGN, alpha 0": 77.2, "CGN, direct": 50.2}

TABLES = [
    Table(
        "NSL, Table 1: digits",
        ["Accuracy", "Plain", "NSL 11", "Plain, adversarial", "NSL 11, adversarial"],
        {f"{source} to {target}": digits(source, target, figures) for (source, target), figures in DIGITS.items()},
        "Two epochs in place of 20, with AdamW in place of SGD for SVHN and the adversarial columns. Those columns "
        "have one seed, 1800 steps of 32 labelled and 32 unlabelled images, and 20,000 target images to draw from. "
        "The reversal has a strength of 0.1, on normalised features. Four such settings were scored on MNIST-m. "
        "SVHN's test set is its first 10,000 images, and its training set was cut again from the full photographs. "
        "The paper leaves parts of MNIST-p, -s and -v open, so [ours](datasets.md#digit-variants) are not the same "
        "images.",
        "NSL's gains appear as in the paper, except on MNIST-s without the adversary. The plain adversarial network "
        "did not learn SVHN itself in these few steps, so its figure on MNIST says nothing.",
    ),
    Table(
        "NSL, section 5.2: the parallel stream",
        ["Accuracy", "CIFAR-10", "MNIST to MNIST-m"],
        {
            arm: [Cell("nsl_cifar10", arm, "cifar10", cifar), Cell("nsl_mnist", arm, "MNIST-m", m) if m else None]
            for arm, (cifar, m) in STREAMS.items()
        },
        "Two epochs in place of 20, and AdamW for CIFAR-10.",
        "As in the paper, NSL alone costs accuracy on CIFAR-10, and the parallel stream wins it back. The further gain "
        "of 2.5 points does not appear.",
    ),
    Table(
        "NSL, Table 2: vessels",
        ["Dice", *(arm[0].upper() + arm[1:] for arm in VESSEL_ARMS)],
        {
            f"{source} to {target}": [
                Cell(f"nsl_{source.lower()}", arm, target, p) for arm, p in zip(VESSEL_ARMS, figures, strict=True)
            ]
            for (source, target), figures in VESSELS.items()
        },
        "A U-Net with an eighth of the widths and one level fewer, for 600 steps on 64 px crops. NSL takes its mean "
        "over a window. Scores are inside the field of view, and the threshold comes from the source. The paper does "
        "not say how it halves STARE.",
        "The paper's gain does not appear at this size: from DRIVE to STARE, NSL is behind in every seed. Here it "
        "compares 8 features, and in the paper 64.",
    ),
    Table(
        "NSL, Table 3: cells",
        ["F-score", "Experiment 1272x603", "Experiment 696x520"],
        {
            arm: [Cell("nsl_cells", arm, name, p) for name, p in zip(("1272x603", "696x520"), figures, strict=True)]
            for arm, figures in CELLS.items()
        },
        "Other data, so compare only the order of the rows: the paper's figures are for GOWT1 and HeLa of the Cell "
        "Tracking Challenge, each trained on a second sequence of its own. Here the same small U-Net as for vessels "
        "is trained on one experiment of the 2018 Data Science Bowl, with zoom, and tested on two others.",
        "Seeds differ more than the rows do, so this neither confirms the paper nor contradicts it.",
    ),
    Table(
        "Conditional Networks, Tables 1 and 2: buildings",
        ["IoU", "Unseen places, pooled", "Validation", "Generalisation gap"],
        {
            arm: [
                Cell("conditional_aerial", arm, part, p)
                for part, p in zip(("score", "validation", "gap"), figures, strict=True)
            ]
            for arm, figures in BUILDINGS.items()
        },
        "Other data, so compare only the order of the rows: 10 megapixels from seven places in place of Inria's 4,500 "
        "from five, and six other places to test on. The U-Net has a quarter of the widths and one level fewer, and "
        "takes 400 steps. Group statistics and the condition are windowed. The paper's `Cond.` is read as the "
        "encoder, and its row without metadata as CGN.",
        "Every row is within noise of BN.",
    ),
    Table(
        "Conditional Networks, Table 3: lymphocytes",
        ["AUC", "BRCA-M2C, test patients", "MoNuSAC, unseen organs"],
        {
            arm: [Cell("conditional_til", arm, "brca_m2c_test"), Cell("conditional_til", arm, "monusac", p)]
            for arm, p in TIL.items()
        },
        "Other data, so compare only the order of the rows: 1,200 patches in place of 86,154, with the hospital as "
        "metadata in place of the cancer type. VGG16 has an eighth of its widths, and trains for 30 epochs at 64 "
        "px. The paper has no unconditional VGG16 in its table, and does not say which statistics it uses.",
        "Plain BN is ahead of every other row in every seed. As in the paper, direct conditioning is the weakest of "
        "the CGN rows. Unlike there, CGN does better without the metadata loss.",
    ),
    Table(
        "A pretrained auxiliary network: buildings",
        ["IoU", "Unseen places, pooled", "Validation", "Generalisation gap"],
        {
            title: [Cell("pretrained_auxiliary", arm, part) for part in ("score", "validation", "gap")]
            for title, arm in {
                "A light U-Net alone": "plain",
                "DINOv2's features under its decoder": "features",
                "Conditioned on those features": "conditioned",
                "The same, with a loss on the coordinates": "metadata",
            }.items()
        },
        "Not in the paper. DINOv2-small is frozen, and every run has 240 steps, which is few for the U-Net alone.",
        "The gain is that of the pretrained features. Neither conditioning on them nor the metadata adds to it.",
    ),
    Table(
        "Conditioning from ImageNet weights: buildings",
        ["IoU", "Unseen places, pooled", "Validation", "Generalisation gap"],
        {
            arm: [Cell("buildings_conditional", arm, part) for part in ("score", "validation", "gap")]
            for arm in ("plain", "CBN")
        },
        "Not in the paper. This is the recipe of `buildings_conditional` and of its twin.",
        "Conditioning is ahead in the first seed, and level in the other two.",
    ),
    Table(
        "Conditioning from ImageNet weights: lymphocytes",
        ["AUC", "BRCA-M2C, test patients", "MoNuSAC, unseen organs"],
        {
            arm: [Cell("til_conditional", arm, part) for part in ("brca_m2c_test", "monusac")]
            for arm in ("plain", "CBN")
        },
        "Not in the paper. This is the recipe of `til_conditional` and of its twin.",
        "Conditioning gains nothing.",
    ),
]
