"""`fairdyn augment`."""

from pathlib import Path

import click

from fairdyn.cli.options import define_command


@define_command("augment")
@click.argument("corpus")
@click.option("--out", "output", metavar="FILE", required=True, help="The local file to write, in the corpus's format.")
@click.option(
    "--two-sided/--one-sided",
    default=True,
    help="Write each record and then its counterfactual (the default), or only the counterfactual.",
)
@click.option("--words", metavar="FILE", help="A TOML file with the words of each class. Default: gendered words.")
@click.option("--column", default="text", show_default=True, help="The text column of JSON Lines or Parquet.")
@click.option("--data-dir", help="Read the word lists from here, not the network. Also FAIRDYN_DATA_DIR.")
def command(corpus: str, output: str, two_sided: bool, words: str | None, column: str, data_dir: str | None) -> None:
    """Swap the gendered words of CORPUS: counterfactual data augmentation.

    CORPUS is a text, JSON Lines or Parquet file, or a directory of them. Each line of a text file is a record.
    """
    from fairdyn.debiasing.augmentation import CorpusAugmenter
    from fairdyn.debiasing.swapping import WordSwapper

    if "://" in output:
        raise click.BadParameter(f"must be a local file, got {output}", param_hint="--out")
    augmenter = CorpusAugmenter(WordSwapper(words, data_dir), two_sided, column)
    counts = augmenter.write_corpus(corpus, Path(output).expanduser())
    written = counts.records + (counts.swapped if two_sided else 0)
    click.echo(f"Swapped words in {counts.swapped:,} of {counts.records:,} records. Wrote {written:,} to {output}")
