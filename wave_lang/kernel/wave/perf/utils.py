"""The command line of a benchmark."""

import argparse

__all__ = ["BaseBenchmark"]


class BaseBenchmark:
    """A subclass adds its own arguments to `parser`."""

    def __init__(
        self,
        description: str = "Times a kernel",
        epilog: str = "",
        formatter_class: type[argparse.HelpFormatter] = argparse.RawTextHelpFormatter,
    ) -> None:
        self.parser = argparse.ArgumentParser(
            description=description, epilog=epilog, formatter_class=formatter_class
        )
        self._add_common_args()

    def _add_common_args(self) -> None:
        add = self.parser.add_argument
        add("--config", required=True, help="a JSON file of the shapes to time")
        add("--output", default="trace.rpd", help="where the results go")
        add("--num_warmup", type=int, default=10, help="runs that are not timed")
        add("--num_iterations", type=int, default=100, help="runs that are")

    def parse(self) -> argparse.Namespace:
        return self.parser.parse_args()
