"""The job of train_lora.py, with the one line that compiles it in the script itself.

pip install ".[examples]"
python examples/finetune_lora.py --output adapter
"""

from train_lora import command_line, trainer_for

import torch_ascend_backend as ascend


def main() -> None:
    parser = command_line()
    parser.add_argument("--eager", action="store_true", help="do not compile, to compare losses")
    given = parser.parse_args()
    trainer = trainer_for(given)
    if not given.eager:
        ascend.optimize(trainer.model)  # The one line.
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
