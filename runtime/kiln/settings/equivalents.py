"""What to use in place of the options of Transformers' Trainer, TRL, Lightning's Trainer and timm's train.py."""

from collections.abc import Mapping

from kiln.settings.declaration import variable_of
from kiln.settings.spellings import normalized

_ADVICE = {
    "num_train_epochs max_epochs": "use --epochs.",
    "per_device_train_batch_size per_gpu_train_batch_size train_batch_size": (
        "use --batch-size for the global batch size, and --micro-batch-size for the samples per forward pass."
    ),
    "per_device_eval_batch_size eval_batch_size validation_batch_size": "drop it: validation uses the same batches.",
    "gradient_accumulation_steps accumulate_grad_batches grad_accum_steps grad_accum accum_steps": (
        "gradient accumulation is automatic: set the global --batch-size, and --micro-batch-size to limit each pass."
    ),
    "auto_find_batch_size": "drop it: the micro-batch is fitted to the GPU, and halved if memory runs out.",
    "clip": "use --max-grad-norm.",
    "keep": "use --keep-weights.",
    "shard": "use --fsdp.",
    "b": "use --batch-size.",
    "wd": "use --weight-decay.",
    "warmup_ratio": "use --warmup.",
    "warmup_epochs": "use --warmup for a fraction of the run, or --warmup-steps.",
    "lr_scheduler_type sched": "use --schedule cosine, linear or constant.",
    "gradient_clip_val clip_grad clip_norm": "use --max-grad-norm.",
    "optim opt": "use --optimizer.",
    "adam_beta1 adam_beta2 adam_epsilon momentum": "write a --task with your own build_optimizer.",
    "model_ema model_ema_decay ema_decay": "use --ema with the decay, such as --ema 0.999.",
    "early_stopping_patience early_stopping": "use --patience.",
    "load_best_model_at_end": "drop it: --keep-weights best is the default.",
    "metric_for_best_model eval_metric monitor greater_is_better": "use --metric NAME, min:NAME or max:NAME.",
    "label_smoothing_factor smoothing": "use --label-smoothing.",
    "train_sampling_strategy": "use --group-by-length or --no-group-by-length.",
    "bf16": "use --precision bf16, which is the default where the GPU has it.",
    "fp16": "use --precision fp16.",
    "amp amp_dtype mixed_precision": "mixed precision is on by default; --precision chooses bf16, fp16 or fp32.",
    "torch_compile torchcompile": "use --compile on.",
    "grad_checkpointing activation_checkpointing": "use --gradient-checkpointing on.",
    "save_steps recovery_interval save_strategy": "use --checkpoint-every, with a number of steps or a time.",
    "save_total_limit checkpoint_hist save_top_k": "use --keep-checkpoints.",
    "resume resume_from_checkpoint ckpt_path": "drop it: the same command resumes from the last checkpoint in --out.",
    "overwrite_output_dir": "use --fresh.",
    "output default_root_dir experiment run_name": "use --out.",
    "max_time": "use --time-limit.",
    "fast_dev_run": "use train --dry-run.",
    "full_determinism": "use --deterministic.",
    "do_train do_eval": "drop it: train also validates, and kiln eval only evaluates.",
    "eval_strategy evaluation_strategy eval_steps val_check_interval": (
        "use --eval-every, with a number of steps or a time. By default, validation follows each epoch."
    ),
    "do_predict test_file": "use --test to score a test set, or kiln predict --out FILE.csv for predictions.",
    "problem_type do_regression": "use --objective.",
    "logging_steps log_every_n_steps log_interval": "drop it: every step is logged to events.jsonl.",
    "report_to logger log_wandb": "use --tensorboard, --wandb PROJECT or --metrics-port.",
    "model_name_or_path model_name initial_checkpoint": "use --model.",
    "data_dir train_dir train_file dataset dataset_name": "use --data, with a path, s3://… or hf://datasets/….",
    "validation_file validation_dir val_split": "use --val.",
    "text_column_name text_column_names dataset_text_field": "use --text-column, and --pair-column for a second text.",
    "label_column_name": "use --label-column.",
    "num_classes num_labels": "drop it: the classes are read from the dataset.",
    "max_seq_length block_size cutoff_len": "use --max-length.",
    "img_size input_size": "use --image-size.",
    "hflip": "use --flip on or off.",
    "reprob": "use --erase.",
    "no_aug": "use --augment none --flip off.",
    "use_peft": "use --lora.",
    "lora_r": "use --lora-rank.",
    "lora_target_modules lora_target target_modules": "use --lora-targets.",
    "load_in_4bit quantization_bit bnb_4bit_quant_type": "use --quantize nf4.",
    "assistant_only_loss completion_only_loss": "drop it: for conversations, the loss is on the assistant's tokens.",
    "padding_free": "drop it: conversations are packed with no padding.",
    "chat_template_path template": "use --chat-template.",
    "beta pref_beta": "use --dpo-beta.",
    "dataloader_num_workers": "use --workers.",
    "dataloader_pin_memory pin_mem": "use --pin-memory on.",
    "devices gpus num_gpus num_processes processes": "every visible GPU is used; --nproc-per-node N uses fewer.",
    "strategy deepspeed": "DDP is the default on several GPUs; --fsdp shards the model.",
    "num_nodes nnodes": "drop it: the nodes are read from Slurm's, Kubernetes' or torchrun's variables.",
    "ddp_timeout": "use --peer-timeout.",
    "accelerator use_cpu no_cuda": "use --device.",
}
EQUIVALENTS = {option: advice for options, advice in _ADVICE.items() for option in options.split()}


def equivalent_of(written: str) -> str | None:
    return EQUIVALENTS.get(normalized(written))


def ignored_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """KILN_* variables that are named after those options, each with its advice."""
    return {variable_of(option): advice for option, advice in EQUIVALENTS.items() if environ.get(variable_of(option))}
