"""What is said in a video: its subtitles, or else what Whisper hears. Only `transcriber` needs PyTorch."""

from parallelvlm.speech.transcript import Transcript

__all__ = ["Transcript"]
