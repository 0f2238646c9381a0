"""Loading, saving, converting and running transformers models. Only this package imports transformers."""

# This import sets off `registration.set_up`, which must not find any module of this package half imported.
from .internals import PreTrainedModel as PreTrainedModel
