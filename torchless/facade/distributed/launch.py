"""torchrun's forerunner, which passes `--local-rank` to the script unless told `--use-env`."""

from collections.abc import Sequence

from torch.distributed.run import get_args_parser, run_as_command


def main(args: Sequence[str] | None = None) -> None:
    parser = get_args_parser()
    parser.add_argument("--use-env", "--use_env", action="store_true", help="the script reads LOCAL_RANK")
    run_as_command(parser.parse_args(args))


if __name__ == "__main__":
    main()
