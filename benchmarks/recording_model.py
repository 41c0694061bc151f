"""A local model that saves each transcript's activations during the pass that answers its questions."""

import numpy as np

from spurious.models.local.activations import get_blocks, record_outputs
from spurious.models.local.model import LocalModel


class RecordingModel(LocalModel):
    def __init__(self, request, saved, directory, questions):
        super().__init__(request, saved)
        self.directory, self.questions = directory, set(questions)

    def load_activations(self, transcript):
        return np.load(self.directory / f"{transcript.digest}.npz")

    async def ask(self, transcript, cells):
        path = self.directory / f"{transcript.digest}.npz"
        if path.exists() or {cell.question for cell in cells} != self.questions:
            return await super().ask(transcript, cells)
        prefix_length = len(self.encode_questions(transcript, [cells[0].question])[0].prefix)
        self.decoder._cached_prefixes = []  # The prefix's states are needed, even if it was run last.
        head_inputs, head = [], self.network.get_output_embeddings()
        with (
            record_outputs([get_blocks(self)[self.layer_count // 2]]) as states,
            head.register_forward_pre_hook(lambda _, inputs: head_inputs.extend(inputs[0][0].numpy())),
        ):
            responses = await super().ask(transcript, cells)
        self.directory.mkdir(exist_ok=True)  # Not earlier: a new run refuses a directory that holds other files.
        # The first token is an attention sink, whose norm would dominate the mean.
        np.savez(path, transcript=states[0][1:prefix_length].numpy().mean(axis=0), answer=np.mean(head_inputs, axis=0))
        return responses
