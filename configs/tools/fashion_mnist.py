"""The reward of the `fashion_mnist` recipe. Run this file to write its data (Xiao et al. 2017, Zalando, MIT)."""

import argparse
import gzip
import io
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
from PIL import Image

NAMES = "T-shirt", "Trousers", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Boot"


def names_it(completion: str, answer: str) -> float:
    """A full stop and letter case do not count, or most of the gain would be from dropping those."""
    return float(completion.strip(" .\n").lower() == answer.lower())


def png(pixels: np.ndarray) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def table(folder: Path, split: str, most: int | None) -> pyarrow.Table:
    images, labels = (
        np.frombuffer(gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=header)
        for name, header in (("images-idx3", 16), ("labels-idx1", 8))
    )
    pictures = [png(pixels) for pixels in images.reshape(-1, 28, 28)[:most]]
    return pyarrow.table({"image": pictures, "answer": [NAMES[label] for label in labels[:most]]})


def main() -> None:
    parser = argparse.ArgumentParser(description="Write fashion_train.parquet and fashion_test.parquet here.")
    parser.add_argument("folder", type=Path, help="with the four .gz files, such as /usr/share/datasets/fashion-mnist")
    parser.add_argument("--rows", type=int, default=10_000, help="of the 60,000 training images")
    chosen = parser.parse_args()
    try:
        for name, split, most in (("train", "train", chosen.rows), ("test", "t10k", None)):
            rows = table(chosen.folder, split, most)
            with open(f"fashion_{name}.parquet", "xb") as file:
                pyarrow.parquet.write_table(rows, file)
            print(f"Wrote {len(rows):,} rows to fashion_{name}.parquet")
    except OSError as error:
        parser.error(f"{error.filename}: {error.strerror}")


if __name__ == "__main__":
    main()
