"""Whether a Transformers classifier tells the two texts of a pair apart by their token types."""

import inspect
from typing import Any


def takes_token_types(config: Any, tokenizer: Any) -> bool:
    """DistilBERT's tokenizer may give them although the model takes none, and RoBERTa has one type only."""
    import transformers

    model: Any = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]
    is_taken = "token_type_ids" in inspect.signature(model.forward).parameters
    return is_taken and "token_type_ids" in tokenizer.model_input_names and getattr(config, "type_vocab_size", 2) > 1
