"""Makes up three agencies' rents, each exported its own way: `python make_tables.py [FOLDER]`."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

DISTRICTS = {"Altstadt": 30, "Hönggerberg": 22, "Seefeld": 36, "Westend": 18}  # rent for each m²


def flats(count: int, seed: int, usual_area: float = 70) -> pd.DataFrame:
    dice = np.random.default_rng(seed)
    area = dice.gamma(9, usual_area / 9, count).round(1)
    district = pd.Series(dice.choice(list(DISTRICTS), count))
    floor, has_lift = dice.integers(0, 7, count), dice.random(count) < 0.5
    view = np.where(has_lift, 40, -40) * floor  # height is worth more only with a lift
    rent = 400 + area * district.map(DISTRICTS) + view + dice.normal(0, 100, count)
    return pd.DataFrame(
        {
            "listing_id": np.arange(count) + 1,
            "district": district,
            "area": area,
            "floor": floor,
            "lift": np.where(has_lift, "yes", "no"),
            "built": pd.Series(dice.integers(1900, 2024, count), dtype="Int64").mask(
                dice.random(count) < 0.1
            ),
            "listed": np.datetime64("2023-01-01") + dice.integers(0, 730, count).astype("m8[D]"),
            "rent": rent.round(2),
        }
    )


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    flats(600, seed=0).to_csv(folder / "north.csv", index=False)
    # As a German Excel saves it, under a title, with the columns in another order and case.
    south = flats(400, seed=1, usual_area=50).iloc[:, ::-1].rename(columns=str.upper)
    style = {"sep": ";", "decimal": ",", "na_rep": "?", "date_format": "%d.%m.%Y"}
    text = "Mieten 2023/24\n\n" + south.to_csv(index=False, **style)
    (folder / "south.csv").write_text(text, "cp1252")
    west = flats(500, seed=2, usual_area=90)
    west.assign(lift=west.lift == "yes").to_excel(folder / "west.xlsx", index=False)
    flats(5, seed=3).drop(columns="rent").to_csv(folder / "new.csv", index=False)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("data"))
