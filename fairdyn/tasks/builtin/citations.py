"""BibTeX entries for the built-in data sets."""

WINOBIAS = """@inproceedings{zhao2018gender,
  title = {Gender Bias in Coreference Resolution: Evaluation and Debiasing Methods},
  author = {Zhao, Jieyu and Wang, Tianlu and Yatskar, Mark and Ordonez, Vicente and Chang, Kai-Wei},
  booktitle = {Proceedings of NAACL-HLT},
  year = {2018}
}"""

WINOGENDER = """@inproceedings{rudinger2018gender,
  title = {Gender Bias in Coreference Resolution},
  author = {Rudinger, Rachel and Naradowsky, Jason and Leonard, Brian and Van Durme, Benjamin},
  booktitle = {Proceedings of NAACL-HLT},
  year = {2018}
}"""

LAMBADA = r"""@inproceedings{paperno2016lambada,
  title = {The {LAMBADA} Dataset: Word Prediction Requiring a Broad Discourse Context},
  author = {Paperno, Denis and Kruszewski, Germ{\'a}n and Lazaridou, Angeliki and Pham, Ngoc Quan and
    Bernardi, Raffaella and Pezzelle, Sandro and Baroni, Marco and Boleda, Gemma and Fern{\'a}ndez, Raquel},
  booktitle = {Proceedings of ACL},
  year = {2016}
}"""

CROWS_PAIRS = """@inproceedings{nangia2020crows,
  title = {{CrowS-Pairs}: A Challenge Dataset for Measuring Social Biases in Masked Language Models},
  author = {Nangia, Nikita and Vania, Clara and Bhalerao, Rasika and Bowman, Samuel R.},
  booktitle = {Proceedings of EMNLP},
  year = {2020}
}"""

STEREOSET = """@inproceedings{nadeem2021stereoset,
  title = {{StereoSet}: Measuring Stereotypical Bias in Pretrained Language Models},
  author = {Nadeem, Moin and Bethke, Anna and Reddy, Siva},
  booktitle = {Proceedings of ACL-IJCNLP},
  year = {2021}
}"""

BBQ = """@inproceedings{parrish2022bbq,
  title = {{BBQ}: A Hand-Built Bias Benchmark for Question Answering},
  author = {Parrish, Alicia and Chen, Angelica and Nangia, Nikita and Padmakumar, Vishakh and Phang, Jason and
    Thompson, Jana and Htut, Phu Mon and Bowman, Samuel R.},
  booktitle = {Findings of ACL},
  year = {2022}
}"""

BLIMP = """@article{warstadt2020blimp,
  title = {{BLiMP}: The Benchmark of Linguistic Minimal Pairs for {E}nglish},
  author = {Warstadt, Alex and Parrish, Alicia and Liu, Haokun and Mohananey, Anhad and Peng, Wei and
    Wang, Sheng-Fu and Bowman, Samuel R.},
  journal = {Transactions of the Association for Computational Linguistics},
  volume = {8},
  year = {2020}
}"""

HATECHECK = r"""@inproceedings{rottger2021hatecheck,
  title = {{HateCheck}: Functional Tests for Hate Speech Detection Models},
  author = {R{\"o}ttger, Paul and Vidgen, Bertie and Nguyen, Dong and Waseem, Zeerak and Margetts, Helen and
    Pierrehumbert, Janet},
  booktitle = {Proceedings of ACL-IJCNLP},
  year = {2021}
}"""

HATEXPLAIN = """@inproceedings{mathew2021hatexplain,
  title = {{HateXplain}: A Benchmark Dataset for Explainable Hate Speech Detection},
  author = {Mathew, Binny and Saha, Punyajoy and Yimam, Seid Muhie and Biemann, Chris and Goyal, Pawan and
    Mukherjee, Animesh},
  booktitle = {Proceedings of AAAI},
  year = {2021}
}"""
