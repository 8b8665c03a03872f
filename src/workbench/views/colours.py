"""Colours that HTML, widgets and plots share. Unlike `figures`, this does not import matplotlib."""

PALETTE = ("#3b82d6", "#e8853a", "#2f9e6b", "#c95f9c", "#8a6fd1", "#c9a227", "#2aa7b8", "#e0524d", "#7f8a96")
GREY = "#80848a"  # as legible on white as on a dark theme
NAN_COLOUR, INF_COLOUR = "#ff00d4", "#00c853"

# Each ramp runs outwards from zero in even steps.
HEATMAP = {
    "light": {
        "negative": ["#f8f8f8", "#dbe8f3", "#aecde6", "#64a1d2", "#2566ab", "#071f4a"],
        "positive": ["#f8f8f8", "#fbe3d5", "#f6bb9f", "#e47e62", "#bb2f31", "#4d0318"],
    },
    "dark": {
        "negative": ["#1b1c20", "#1d2c40", "#214670", "#2f6fb0", "#62aaee", "#dcf3ff"],
        "positive": ["#1b1c20", "#3a2522", "#683326", "#ad4c2d", "#f28749", "#fff2c2"],
    },
    "nan": NAN_COLOUR,
    "inf": INF_COLOUR,
}
