"""The colours of pages and plots, for a light and for a dark background. Each is a CSS variable."""

# Light values are unique, since a plot's colours are traced back to their names by value.
COLOURS = {
    "paper": ("#ffffff", "#14171c"),
    "panel": ("#f5f6f8", "#1d2128"),
    "rule": ("#dde1e6", "#333a45"),
    "ink": ("#1b1f24", "#e6e9ee"),
    "muted": ("#59626e", "#a0a9b6"),
    "bar": ("#b5d5ee", "#2b5273"),
    "link": ("#0b5cad", "#7db8f5"),
    "sound": ("#0a6580", "#6cc7e0"),
    "lossy": ("#855400", "#f0bc54"),
    "wrong": ("#b3261e", "#ff9285"),
    "crashed": ("#7a2fa8", "#d7a6f7"),
    # After Okabe and Ito's set for colour-blind readers. Markers tell the series apart as well.
    "series0": ("#0072b2", "#56b4e9"),
    "series1": ("#d55e00", "#ff8a3d"),
    "series2": ("#009e73", "#2fd0a2"),
    "series3": ("#cc79a7", "#e79cc6"),
    "series4": ("#c48600", "#f0e442"),
    "series5": ("#5b4bb7", "#a99cf5"),
    "series6": ("#30343a", "#d5d9df"),
    "series7": ("#8c6d4f", "#c4a484"),
    # The size of an error. Lightness changes steadily, so the order survives in greyscale.
    "heat0": ("#eaf4f8", "#182a33"),
    "heat1": ("#fde7b0", "#4d3d14"),
    "heat2": ("#fbc677", "#754812"),
    "heat3": ("#f29a55", "#a34d1c"),
    "heat4": ("#bf4526", "#e8825a"),
    "heat5": ("#7f1d2b", "#ffb9a8"),
}
LIGHT = {name: light for name, (light, _) in COLOURS.items()}
SERIES = tuple(colour for name, colour in LIGHT.items() if name.startswith("series"))
GLYPHS = {"sound": "✓", "lossy": "▲", "wrong": "✕", "crashed": "‼", "unsupported": "–", "unavailable": "–"}
GLYPHS |= {"accurate": "✓", "degraded": "▲", "broken": "✕", "not_run": "–"}
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "<", ">", "h", "*")
DASHES = ("-", "--", "-.", ":", (0, (6, 1.5, 1, 1.5, 1, 1.5)))
# The largest error at each level of colour but the first and the last, as a share of the output's size.
SHARE_EDGES = (1e-5, 1e-3, 1e-2, 1)
