from gspo_trainer.cli.commands import train_command

if __name__ == "__main__":
    train_command()
