# Each is built by its `pip` steps, and then `main` fails. The quick ones are small, need no torch, and run in `make test`.

removed-attribute:
  quick: true
  pip: [install pillow==10.4.0]
  cause: package-version-mismatch
  main: |
    from PIL import Image
    Image.new("RGB", (32, 32)).resize((8, 8), Image.ANTIALIAS)

typo:
  quick: true
  pip: [install pillow==10.4.0]
  cause: unrecognized
  says: ImageFilter
  main: from PIL import ImageFliter

another-name-on-the-index:
  quick: true
  pip: []
  cause: package-missing
  main: |
    import yaml
    yaml.safe_load("lr: 0.1")

between-packages-without-a-history:
  quick: true
  pip: [install flask==2.1.3 werkzeug==3.0.6]
  cause: package-version-mismatch
  main: |
    import flask
    flask.Flask("demo")

removed-name:
  source: https://github.com/stanford-futuredata/ColBERT/issues/397
  pip:
    - install transformers==4.51.3 huggingface_hub==0.30.2 tokenizers==0.21.1 numpy==1.26.4
  cause: package-version-mismatch
  main: |
    import torch
    from transformers import AdamW, BertConfig, BertForSequenceClassification

    model = BertForSequenceClassification(BertConfig(vocab_size=50, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16))
    optimizer = AdamW(model.parameters(), lr=1e-3)
    model(torch.randint(50, (2, 6)), labels=torch.tensor([0, 1])).loss.backward()
    optimizer.step()

callee-too-new:
  source: https://github.com/mit-han-lab/distrifuser/issues/24
  pip:
    - install diffusers==0.27.2 huggingface_hub==0.26.5 numpy==1.26.4
  cause: package-version-mismatch
  main: |
    import torch
    from diffusers import DDPMScheduler

    scheduler = DDPMScheduler(num_train_timesteps=10)
    clean = torch.randn(1, 3, 8, 8)
    print(scheduler.add_noise(clean, torch.randn_like(clean), torch.tensor([5])).shape)

callee-too-old:
  source: https://github.com/huggingface/peft/issues/2292
  pip:
    - install peft==0.14.0 transformers==4.41.2 accelerate==0.34.2 huggingface_hub==0.26.5 numpy==1.26.4 setuptools==80.9.0
  cause: package-version-mismatch
  main: |
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import GPT2Config, GPT2LMHeadModel

    base = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0))
    model = get_peft_model(base, LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM"))
    ids = torch.randint(50, (2, 6))
    model(input_ids=ids, labels=ids).loss.backward()
    model.print_trainable_parameters()

version-guard:
  source: https://github.com/YanWenKun/Hunyuan3D-2-WinPortable/issues/104
  pip:
    - install transformers==4.57.1 huggingface_hub==0.36.0 tokenizers==0.22.1 numpy==2.2.6
    - install huggingface_hub==1.1.2
  cause: package-version-mismatch
  main: |
    import torch
    from transformers import BertConfig, BertModel

    model = BertModel(BertConfig(vocab_size=50, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16))
    print(model(torch.randint(50, (2, 6))).last_hidden_state.shape)

removed-keyword:
  source: https://github.com/huggingface/cookbook/issues/305
  pip:
    - install trl==0.17.0 transformers==4.51.3 accelerate==1.6.0 datasets==3.5.0 pyarrow==19.0.1 pandas==2.2.3 huggingface_hub==0.30.2 numpy==1.26.4 setuptools==80.9.0
  cause: package-version-mismatch
  main: |
    import tempfile
    from datasets import Dataset
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast
    from trl import SFTConfig, SFTTrainer

    words = Tokenizer(models.WordLevel({"<eos>": 0, "a": 1, "b": 2}, unk_token="<eos>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tok = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>", pad_token="<eos>")
    model = GPT2LMHeadModel(GPT2Config(vocab_size=3, n_embd=16, n_layer=1, n_head=2))
    data = Dataset.from_dict({"text": ["a b a b"] * 8})
    with tempfile.TemporaryDirectory() as out:
        args = SFTConfig(output_dir=out, max_steps=1, report_to="none", save_strategy="no", use_cpu=True)
        SFTTrainer(model=model, args=args, train_dataset=data, tokenizer=tok).train()

removed-module:
  pip:
    - install pytorch-lightning==2.1.4 torchmetrics==1.4.3 lightning-utilities==0.15.2 setuptools==82.0.0 numpy==1.26.4
  cause: package-version-mismatch
  main: |
    import pytorch_lightning as pl
    import torch

    class Net(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)
        def training_step(self, batch, batch_idx):
            return self.layer(batch).pow(2).mean()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    trainer = pl.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(Net(), torch.utils.data.DataLoader(torch.randn(8, 4), batch_size=4))

new-required-argument:
  source: https://github.com/rasbt/machine-learning-book/issues/128
  pip:
    - install torchmetrics==1.4.3 numpy==1.26.4 setuptools==80.9.0
  cause: package-version-mismatch
  main: |
    import torch
    import torchmetrics

    accuracy = torchmetrics.Accuracy()
    print(accuracy(torch.randn(8, 3).softmax(-1), torch.randint(3, (8,))))

generated-code:
  source: https://github.com/tensorflow/tensorboard/issues/5817
  pip:
    - install tensorboard==2.9.1 protobuf==3.19.6 numpy==1.23.5 setuptools==80.9.0
    - install protobuf==4.25.3
  cause: package-version-mismatch
  main: |
    import tempfile
    from torch.utils.tensorboard import SummaryWriter

    with tempfile.TemporaryDirectory() as logs, SummaryWriter(logs) as writer:
        writer.add_scalar("loss", 0.5, 0)

numpy-2:
  source: https://github.com/openai/gym/issues/3294
  pip:
    - install gym==0.26.2 numpy==2.2.6
  cause: package-version-mismatch
  main: |
    import gym
    import torch

    env = gym.make("CartPole-v1")
    observation, _ = env.reset(seed=0)
    action = torch.nn.Linear(4, 2)(torch.from_numpy(observation)).argmax().item()
    print(env.step(action)[1])

files-deleted-by-a-twin:
  pip:
    - install opencv-python-headless==4.10.0.84 numpy==1.26.4
    - install opencv-python==4.10.0.84
    - uninstall -y opencv-python
  cause: package-broken
  main: |
    import cv2
    import numpy as np
    import torch

    image = cv2.resize(np.zeros((32, 32, 3), np.uint8), (8, 8))
    print(torch.nn.Conv2d(3, 2, 3)(torch.from_numpy(image).permute(2, 0, 1).float()).shape)

removed-without-a-history:
  pip: [install moviepy==2.1.1 numpy==1.26.4]
  cause: package-version-mismatch
  main: import moviepy.editor

missing-extra:
  pip: [install imageio==2.34.0 numpy==1.26.4]
  cause: package-missing
  main: |
    import imageio, numpy
    imageio.mimsave("out.mp4", [numpy.zeros((16, 16, 3), "uint8")] * 4, fps=4)

renamed-in-a-modules-own-words:
  pip: [install gymnasium==1.1.1]
  cause: package-version-mismatch
  main: |
    import gymnasium as gym
    gym.wrappers.FrameStack(gym.make("CartPole-v1"), 4)

method-of-a-base-class:
  pip: [install pydantic==1.10.18]
  cause: package-version-mismatch
  main: |
    from pydantic import BaseModel
    class Settings(BaseModel):
        rate: float
    Settings(rate=0.1).model_dump()

guard-of-an-unmet-requirement:
  pip: [install pydantic==2.12.3, install pydantic-core==2.41.5]
  cause: package-version-mismatch
  main: from pydantic import BaseModel
