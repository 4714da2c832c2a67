"""Opening the run folders of earlier releases as they were trained."""

import utm
from utm_extras import pods


class Run(pods.Run):
    def settings(self) -> utm.Settings:
        """Format 1 read every padded .npy folder as plain rows, ARC's too."""
        config, task, data = super().settings()
        is_arrays = task.alphabet == utm.Task().alphabet and not task.sudoku
        if is_arrays and task.padded and self.read("config.json")["format"] == 1:
            config = utm.Config(**vars(config) | {"plain_rows": True})
        return utm.Settings(config, task, data)
