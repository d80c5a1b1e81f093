"""Trains PPO on CartPole, and saves and loads it."""

from stable_baselines3 import PPO

PPO("MlpPolicy", "CartPole-v1", n_steps=16, batch_size=8, n_epochs=1, seed=0).learn(32).save("agent")
results = PPO.load("agent").policy.state_dict()
