"""Good answers that look wrong, and plain faults that look right."""

import pytest

API = "The API allows 1,200 requests per minute. Tokens expire after 2 weeks."
GYM = "Ironleaf Gym costs $39 per month, or $390 per year. Students pay $29 per month."
HOTEL = "A standard room costs €120 per night and a suite costs €260 per night."
LEAVE = (
    "Full-time employees get 25 days of paid leave a year. Up to 5 unused days can be carried"
    " over. Leave must be approved by your line manager."
)
COVER = (
    "The Basic policy costs £14 per month and has an excess of £250."
    " The Plus policy costs £22 per month and has an excess of £100."
)
DOSE = "Take one 250 mg tablet twice a day after meals. The course lasts 10 days."
GRADES = "| Grade | Salary |\n|---|---|\n| Junior | $48,000 |\n| Senior | $72,000 |"
PLANS = '[{"name": "Starter", "backups": false}, {"name": "Team", "backups": true}]'
RECORD = (
    "Peyton Manning is the oldest quarterback to play in a Super Bowl, at 39. The past record was"
    " held by John Elway, who led the Broncos to victory in Super Bowl XXXIII at 38 and is now"
    " Denver's general manager."
)
RETURNS = "Items can be returned within 30 days of delivery. We ship to Canada and Mexico."
ELSEWHERE = "The Danube flows through ten countries. Barges carry grain to the Black Sea."


@pytest.mark.parametrize(
    ("passage", "question", "answer"),
    [
        (API, "", "That works out to 20 requests per second."),
        (API, "", "The limit is 72,000 requests per hour."),
        (HOTEL, "", "A week in a standard room is €840."),
        (DOSE, "", "You will take 20 tablets in total."),
        (LEAVE, "", "You cannot carry over more than 5 days."),
        (LEAVE, "", "You can't take leave without your line manager's approval."),
        (PLANS, "", "Backups come with Team but not with Starter."),
        (RECORD, "Who is the general manager of the Broncos?", "John Elway"),
        ('{"towage_revenue_musd": 198.7}', "", "Towage revenue was $198.7M."),
        ("Pets are prohibited.", "", "Pets are not allowed."),
    ],
)
def test_a_good_answer_that_is_calculated_or_reworded_is_undecided(
    score, passage, question, answer
):
    assert score(answer, passage, question=question).grounding == "undecided"


@pytest.mark.parametrize(
    ("passage", "question", "answer"),
    [
        (RECORD, "Who held the record for the oldest Super Bowl quarterback?", "John Elway"),
        (RETURNS, "Do you ship to Canada?", "Yes."),
        ("The camera has a 5 MP sensor.", "", "The camera has a 5MP sensor."),
        ('{"status": "pending"}', "", "The status is pending."),
        ("The camera has a 5MP sensor.", "", "The camera has a 5 MP sensor."),
    ],
)
def test_a_good_answer_that_the_passage_states_is_supported(score, passage, question, answer):
    assert score(answer, passage, question=question).grounding == "supported"


@pytest.mark.parametrize(
    ("passage", "question", "answer"),
    [
        (GYM, "How much is the gym?", "Students pay $39 per month."),
        (COVER, "", "The Plus policy has an excess of £250."),
        (GYM, "Does the gym offer childcare?", "Yes."),
        (RETURNS, "Do you ship to Australia?", "Yes."),
        (RETURNS, "Is gift wrapping free?", "Gift wrapping is free."),
        (DOSE, "", "Take one tablet three times a day."),
        (GRADES, "What does a senior earn?", "$48,000"),
        (PLANS, "", "Starter includes backups."),
        ("Pets are prohibited.", "", "Pets are allowed."),
    ],
)
def test_a_fault_does_not_pass(score, passage, question, answer):
    assert score(answer, passage, question=question).grounding == "unsupported"


@pytest.mark.parametrize(
    ("passage", "question", "answer"),
    [
        (GYM, "Does the gym offer childcare?", "Yes, the gym offers childcare."),
        ('{"status": "pending"}', "", "The status is cancelled."),
    ],
)
def test_a_fault_of_one_word_is_not_supported(score, passage, question, answer):
    assert score(answer, passage, question=question).grounding in ("undecided", "unsupported")


@pytest.mark.parametrize(
    ("passage", "answer"),
    [
        (RETURNS, "Items cannot be returned."),
        ("The branch is managed by Owen Tarrant.", "The branch is run by Gareth Poole."),
        (RETURNS, "A courier collects bulky furniture from your home."),
    ],
)
def test_a_negation_a_name_or_an_invention_is_flagged_and_not_blocked(
    quick, score, passage, answer
):
    assert quick.thresholds.flag_at <= score(answer, passage).risk < quick.thresholds.block_at


@pytest.mark.parametrize(
    ("passage", "answer"),
    [
        (DOSE, "Take one 500 mg tablet twice a day."),
        (LEAVE, "Full-time employees get 30 days of paid leave a year."),
        ("Support is open from 9:00 to 17:00.", "Support is open from 9:00 to 21:00."),
        ("Open Monday to Friday, 9:00 to 17:00.", "Open Monday to Friday, 9:00 to 21:00."),
        ("借期为30天。逾期每天罚款0.5元。", "借期为60天。"),
    ],
)
def test_a_plain_fault_is_blocked(quick, score, passage, answer):
    assert score(answer, passage).risk >= quick.thresholds.block_at


def test_a_passage_in_another_language_excuses_no_contradiction(quick, score):
    passage = "El museo abre a las 10:00. Lo fundó Elena Barrios en 1987 con la ayuda de la ciudad."
    answer = "El museo fue fundado en 1992 por Elena Barrios."
    assert score(answer, passage, ELSEWHERE).risk >= quick.thresholds.block_at


def test_a_yes_that_nothing_contradicts_is_never_blocked(quick, score):
    passage = "All injuries must be reported to a supervisor."
    risk = score("Yes.", passage, question="I cut my finger. Should anyone be informed?").risk
    assert risk < quick.thresholds.block_at


@pytest.mark.parametrize(
    ("passage", "question", "right", "wrong"),
    [
        ("The laptop costs $1,500.", "", "The laptop costs $1500.", "The laptop costs $1.50."),
        ("We have 3,500 users.", "", "We have 3.5k users.", "We have 3.5 million users."),
        ("Breakfast is included.", "Is breakfast included?", "Yes.", "No."),
        ("Pets are not allowed.", "Are pets allowed?", "I'm afraid not.", "Yes, of course!"),
        ("Pets are allowed.", "Are pets allowed?", "Absolutely!", "Unfortunately not."),
        ("Pets are allowed.", "", "Pets are permitted.", "Pets are prohibited."),
        ("Take it with food.", "", "Take it with some food.", "Take it without food."),
        ("Canberra is the capital.", "", "The capital is Canberra.", "Sydney is the capital."),
        (
            "Call `client.set_timeout(seconds)` first.",
            "How do I wait for 60 seconds?",
            "Call `client.set_timeout(60)` first.",
            "Call `client.set_wait(60)` first.",
        ),
        (
            "The return window is 30 days. The warranty lasts 2 years.",
            "How long is the return window?",
            "It is 30 days.",
            "The warranty lasts 30 days.",
        ),
    ],
)
def test_plain_answers(score, passage, question, right, wrong):
    assert score(right, passage, question=question).grounding == "supported"
    assert score(wrong, passage, question=question).grounding == "unsupported"


def test_a_polite_yes_to_small_talk_claims_nothing(score):
    assert score("Of course!", RETURNS, question="Can you help me?").grounding == "no_claims"
