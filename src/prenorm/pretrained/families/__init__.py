"""The families of `transformers` that our blocks run: one table for each."""

from typing import Any

from prenorm.pretrained.families import audio, decoders, images, seq2seq, text
from prenorm.pretrained.families.base import Table

# By the class of the trunk. Where a family has several kinds of layer, the first that fits holds.
TABLES: dict[str, tuple[Table, ...]] = {
    **dict.fromkeys(["RobertaModel", "XLMRobertaModel", "CamembertModel"], (text.Roberta(),)),
    "BertModel": (text.Bert(),),
    "ElectraModel": (text.Electra(),),
    "MPNetModel": (text.MPNet(),),
    "DistilBertModel": (text.DistilBert(),),
    "ModernBertModel": (text.ModernBert(),),
    "EsmModel": (text.Esm(),),
    "T5Stack": (seq2seq.GatedT5(), seq2seq.T5()),
    "BartEncoder": (seq2seq.Bart(),),
    "LlamaModel": (decoders.Llama(),),
    "Qwen3Model": (decoders.Qwen3(),),
    "ViTModel": (images.ViT(),),
    "Dinov2Model": (images.GatedDinov2(), images.Dinov2()),
    "CLIPTextModel": (images.ClipText(),),
    "CLIPVisionModel": (images.ClipVision(),),
    "SiglipTextModel": (images.SiglipText(),),
    "SiglipVisionModel": (images.SiglipVision(),),
    "WhisperEncoder": (audio.Whisper(),),
    "Wav2Vec2Model": (audio.PreNormWav2Vec2(), audio.Wav2Vec2()),
}


def table_for(kind: type, trunk: Any) -> Table | None:
    return next((table for table in TABLES.get(kind.__name__, ()) if table.fits(trunk)), None)
