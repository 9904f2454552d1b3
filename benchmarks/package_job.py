"""One package's whole job, in a new process: `package_job CONTENDER PACKAGE INPUTS RESULTS FILE...`.

Each function imports its package and loads its models as a user would, and gives the call for one input.
That returns the answer as arrays: floats are compared within the tolerance, and the others exactly.
"""

import sys

from benchmarks.stream_job import time_stream

CONTENDERS = ["stridewise", "onnxruntime"]


def rapidocr(detector, classifier, recogniser):
    from rapidocr import RapidOCR

    files = {"Det.model_path": detector, "Cls.model_path": classifier, "Rec.model_path": recogniser}
    engine = RapidOCR(params=files | {"Global.log_level": "error"})

    def read(page):
        lines = engine(page)
        return lines.txts, lines.boxes, lines.scores

    return read


def silero_vad():
    import torch
    from silero_vad import load_silero_vad

    model = load_silero_vad(onnx=True)

    def listen(sound):
        model.reset_states()
        chunks = torch.from_numpy(sound).unfold(0, 512, 512)
        return ([model(chunk, 16000).item() for chunk in chunks],)

    return listen


def faster_whisper():
    from faster_whisper.vad import get_speech_timestamps

    return lambda sound: ([(span["start"], span["end"]) for span in get_speech_timestamps(sound)],)


def piper(model):
    from piper import PiperVoice, SynthesisConfig

    voice, noiseless = PiperVoice.load(model), SynthesisConfig(noise_scale=0, length_scale=1, noise_w_scale=0)

    def say(sentence):
        (chunk,) = voice.synthesize(sentence, noiseless)
        return chunk.audio_float_array.shape, chunk.audio_float_array

    return say


def kokoro(model, voices):
    from kokoro_onnx import Kokoro

    speaker = Kokoro(model, voices)

    def say(sentence):
        sound, _ = speaker.create(sentence, "average", trim=False)  # Rounding can move where a trim cuts.
        return sound.shape, sound

    return say


def yolo(model):
    from ultralytics import YOLO

    detector = YOLO(model, task="detect")

    def detect(photograph):
        boxes = detector.predict(photograph, verbose=False)[0].boxes.numpy()
        boxes = boxes[boxes.xyxy.sum(1).argsort()]  # They come by score, where rounding can swap two.
        return boxes.cls.astype(int), boxes.xyxy, boxes.conf

    return detect


PACKAGES = {load.__name__: load for load in (rapidocr, silero_vad, faster_whisper, piper, kokoro, yolo)}


def main(contender, package, inputs, results, *files):
    def load():
        if contender == "stridewise":
            import stridewise.onnx

            stridewise.onnx.replace_onnxruntime()
        return PACKAGES[package](*files)

    answers = []
    time_stream(load, inputs, answers.append)
    import numpy as np

    assert sys.modules["onnxruntime"].InferenceSession.__module__.startswith(contender), "the other one ran"
    np.savez(results, *map(np.concatenate, zip(*answers)))


if __name__ == "__main__":
    main(*sys.argv[1:])
