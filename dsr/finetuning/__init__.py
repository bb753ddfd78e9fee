"""The implementation of `dsr.finetune`."""
