"""Running a model or an exported file over many images. Nothing here knows the task."""
